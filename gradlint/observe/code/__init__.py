"""The user's code, as a running process sees it: frames, and the syntax behind them."""
