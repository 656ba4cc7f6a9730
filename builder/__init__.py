"""What the image build runs."""
