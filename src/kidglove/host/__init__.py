"""What kidglove learns about, and keeps on, the machine it runs on."""
