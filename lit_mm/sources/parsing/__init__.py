"""Containers of records (JSON, tables, XML, Parquet), and the spellings of boxes and masks in them."""
