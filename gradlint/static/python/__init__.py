"""An abstract interpreter of Python. What it does not know, it asks of a plug-in: see `plugin.py`."""
