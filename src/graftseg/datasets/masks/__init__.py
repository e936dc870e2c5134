"""Turn a case's mask files into its labels: label maps through a legend, and masks per structure as layers."""
