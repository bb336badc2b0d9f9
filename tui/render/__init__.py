"""Holds pure functions from plain data to Rich renderables. The screens and the plain commands share them."""
