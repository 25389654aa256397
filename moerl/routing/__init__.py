"""Routes as data, the router regularisers, and router statistics."""
