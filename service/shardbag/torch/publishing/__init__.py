"""Publishes the rows that training changes, as row updates."""
