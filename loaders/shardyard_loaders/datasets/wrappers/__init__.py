"""Readers that are made of other datasets: selected, mapped, joined, or read item by item."""
