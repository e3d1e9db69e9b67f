"""o_proj"""
