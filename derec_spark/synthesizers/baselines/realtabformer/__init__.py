"""REaLTabFormer (Solatorio and Dupriez, 2023), trained and sampled by its own package."""
