"""`make device-check`: one run that tells what works on a real accelerator."""
