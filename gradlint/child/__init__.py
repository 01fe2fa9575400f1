"""What runs inside the script's process, around the observer. It needs only torch and the standard library."""
