"""What tilewright keeps on disk: writing a file whole, and the folder of records."""
