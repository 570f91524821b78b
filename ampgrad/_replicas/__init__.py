"""Arrays with a leading replica axis: making them, and mapping over them."""
