"""Values: what every other layer passes around."""
