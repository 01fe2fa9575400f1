"""What the tests of the table share."""

import torch

# The table also serves older and newer releases, which lack some of its names.
IS_CURRENT = torch.__version__.startswith("2.13.")


def last_name(path):
    return path.rpartition(".")[2]
