"""sparse_mla"""
