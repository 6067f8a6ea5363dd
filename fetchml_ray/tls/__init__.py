"""Certificates, pins and encrypted connections."""
