"""Runs a laid-out model beside plain transformers, and says where they part."""
