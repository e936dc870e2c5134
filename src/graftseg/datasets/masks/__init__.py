"""From a case's mask files to its labels: label maps through a legend, a mask per structure as layers."""
