"""Model families: config translation, weight maps, and Hugging Face folders."""
