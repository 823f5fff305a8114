"""The judge: a language model that scores a reply by a rubric.

`messages` writes its prompt and `opinion` reads its answer. `server` makes the calls, within the
operator's limit. `judge` joins them, and turns what happened into a verdict.
"""
