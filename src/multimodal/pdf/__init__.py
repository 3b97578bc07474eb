"""Draws the pages of a PDF with PDFium. Importing a module here needs the `pdf` extra."""
