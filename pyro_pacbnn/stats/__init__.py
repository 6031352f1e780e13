"""Inequalities and tail bounds, as functions of plain numbers. Nothing here needs torch."""
