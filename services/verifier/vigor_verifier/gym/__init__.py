"""Grades reasoning-gym problems with the library's scorers, in the sandbox.

`answers` finds a reply's answer and screens it, `scorer` is what runs confined, and `grader` joins
them.
"""
