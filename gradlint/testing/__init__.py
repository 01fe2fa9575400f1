"""gradlint in a test suite. Importing this needs neither torch nor pytest."""

from gradlint.testing.assertion import assert_trains

__all__ = ["assert_trains"]
