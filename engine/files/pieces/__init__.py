"""Parts of a weight file, in either format, that are fetched, kept and checked one by one."""
