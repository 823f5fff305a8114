"""From an agent's messages to tokens, and from sampled tokens back to a message. No I/O."""
