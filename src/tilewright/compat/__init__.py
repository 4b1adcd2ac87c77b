"""Other libraries' interfaces, each a thin translation onto the public operations. Import the one that you need."""
