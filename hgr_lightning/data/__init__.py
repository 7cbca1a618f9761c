"""Data set readers, validation, splits, augmentation and loading."""
