use spinverbs::Completion;

fn reading(completion: Completion) -> u8 {
    let bytes = completion.bytes();
    drop(completion);
    bytes[0]
}

fn main() {}
