"""Finds a job's data files, and reads them as a stream of rows."""
