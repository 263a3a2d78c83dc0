"""The ring file: its layout, its writer and its reader."""
