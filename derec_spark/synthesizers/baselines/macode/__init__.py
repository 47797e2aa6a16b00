"""MaCoDE (An et al., 2025): a transformer that learns each masked cell's distribution given the others."""
