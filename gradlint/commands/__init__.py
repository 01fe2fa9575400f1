"""What a user can ask for, from end to end. These modules only wire the other packages together."""
