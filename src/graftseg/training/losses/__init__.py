"""Loss functions. An objective combines them."""
