"""Routes as data: their validation and statistics."""
