"""Read DICOM images as series, and read and write SEG and RTSTRUCT. pydicom is imported only when a file needs it."""
