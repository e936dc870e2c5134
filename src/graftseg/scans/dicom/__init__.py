"""DICOM: images as series, and SEG and RTSTRUCT as segments. Its libraries are imported once a file needs them."""
