"""From files on disk to the IR: discovery, decoding, notebooks, suppressions and lowering."""
