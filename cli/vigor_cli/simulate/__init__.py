"""`vigor simulate`: what set-ups would cost, from recorded rewards and lengths."""
