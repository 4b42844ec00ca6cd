"""Implements nvFuser's class API and direct API."""
