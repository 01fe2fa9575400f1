"""Positions for a tree that has none. libcst's own position pass costs five times the parse."""

from __future__ import annotations


class Cursor:
    """Follows a walk through the text. The walk must take every word, literal and bracket, in order.

    Then only white space, comments and punctuation lie between the cursor and the next token.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def take(self, token: str) -> int:
        """Move past the next `token`, and give its start."""
        text, at = self.text, self.at
        found = text.find(token, at)
        while found > at and (comment := text.find("#", at, found)) >= 0:
            at = text.find("\n", comment)
            found = text.find(token, at) if at >= 0 else -1
        if found < 0:
            return self.at
        self.at = found + len(token)
        return found
