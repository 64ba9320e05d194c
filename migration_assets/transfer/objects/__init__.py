"""Views, dictionaries and other definitions that hold no rows of their own."""
