"""The smallest source that passes the contract: tables in a JSON file. Copy it to start another."""
