"""The KServe server for Clef and its copies. Nothing here is public but `cli.main`."""
