"""Arrays of every framework: recognising them, operating on them and handing them over."""
