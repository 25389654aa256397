"""What a chat model reads and writes: its template, and its format for tool calls."""
