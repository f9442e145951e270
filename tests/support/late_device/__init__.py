"""The test device: stand-ins for the vendors' libraries, and for the parts of torch above them."""
