"""Decides what each target table is, and how rows reach it. Changes nothing."""
