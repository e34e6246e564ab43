"""From a signature to a JSON schema, and from JSON back to checked arguments."""
