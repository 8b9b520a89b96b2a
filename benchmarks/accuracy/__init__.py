"""What INT8 costs in mAP, by model, method and number of photos: the table in docs/accuracy.md."""
