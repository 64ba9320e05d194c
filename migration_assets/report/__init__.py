"""The document that signs off a cutover, as HTML, CSV or JSON."""
