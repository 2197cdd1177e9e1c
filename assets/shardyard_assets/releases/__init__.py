"""Inspecting releases, moving their pointers, and freeing what none of them needs."""
