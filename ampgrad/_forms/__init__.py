"""The forms that a state may be kept in, coded or split, and the way to and from the plain one."""
